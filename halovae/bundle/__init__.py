"""The bundle format: all that the exporter and the runtime share."""
