include: _generate_yaml
task: steer_generate_sw
dataset_kwargs: {language: sw}
