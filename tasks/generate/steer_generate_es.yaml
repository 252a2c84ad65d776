include: _generate_yaml
task: steer_generate_es
dataset_kwargs: {language: es}
