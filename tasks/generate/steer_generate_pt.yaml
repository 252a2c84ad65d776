include: _generate_yaml
task: steer_generate_pt
dataset_kwargs: {language: pt}
