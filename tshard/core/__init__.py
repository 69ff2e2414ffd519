"""The tensor, and the engine that runs its ops eagerly or while torch traces."""
