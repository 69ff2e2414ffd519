"""Pictures of layouts, HTML pages and units."""
