"""From a model and its data to draws and estimates."""
