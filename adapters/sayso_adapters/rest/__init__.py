"""The HTTP door: contracts at `POST /tools/NAME`, and their description at `/openapi.json`."""
