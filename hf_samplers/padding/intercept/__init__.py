"""Put all of this on a model, and take it off again."""
