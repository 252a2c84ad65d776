include: _flores_yaml
task: steer_flores_it
dataset_kwargs: {language: it, name: Italian}
