include: _generate_yaml
task: steer_generate_ar
dataset_kwargs: {language: ar}
