"""The classes and functions that the task YAML files name."""
