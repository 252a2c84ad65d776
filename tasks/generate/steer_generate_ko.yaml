include: _generate_yaml
task: steer_generate_ko
dataset_kwargs: {language: ko}
