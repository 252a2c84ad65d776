include: _flores_yaml
task: steer_flores_ko
dataset_kwargs: {language: ko, name: Korean}
