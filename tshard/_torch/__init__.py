"""Every private torch API that the runtime uses, by subject."""
