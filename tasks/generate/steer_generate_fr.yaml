include: _generate_yaml
task: steer_generate_fr
dataset_kwargs: {language: fr}
