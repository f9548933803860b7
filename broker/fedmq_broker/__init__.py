"""Everything MQTT: the connection, chunked transfer and the local broker. Internal."""
