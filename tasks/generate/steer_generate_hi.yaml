include: _generate_yaml
task: steer_generate_hi
dataset_kwargs: {language: hi}
