include: _flores_yaml
task: steer_flores_hi
dataset_kwargs: {language: hi, name: Hindi}
