include: _generate_yaml
task: steer_generate_nl
dataset_kwargs: {language: nl}
