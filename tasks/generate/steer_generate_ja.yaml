include: _generate_yaml
task: steer_generate_ja
dataset_kwargs: {language: ja}
