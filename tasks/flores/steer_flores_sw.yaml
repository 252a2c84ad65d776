include: _flores_yaml
task: steer_flores_sw
dataset_kwargs: {language: sw, name: Swahili}
