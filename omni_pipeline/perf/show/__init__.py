"""An analysis or a comparison as text, Markdown, HTML and JSON, in English or Chinese."""
