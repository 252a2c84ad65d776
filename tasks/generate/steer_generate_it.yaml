include: _generate_yaml
task: steer_generate_it
dataset_kwargs: {language: it}
