"""What stands between the browser and the page's events: guards, uploads, addresses and the HTTP API."""
