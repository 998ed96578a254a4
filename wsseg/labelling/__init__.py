"""The labelling page: its server and its static files. Only `server` needs the `label` extra."""
