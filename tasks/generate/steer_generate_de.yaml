include: _generate_yaml
task: steer_generate_de
dataset_kwargs: {language: de}
