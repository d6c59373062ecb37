"""The steps that need the whole model: start-up, reloading and the forecast."""
