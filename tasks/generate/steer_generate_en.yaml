include: _generate_yaml
task: steer_generate_en
dataset_kwargs: {language: en}
