include: _generate_yaml
task: steer_generate_zh
dataset_kwargs: {language: zh}
