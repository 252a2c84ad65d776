include: _mlqa_yaml
task: steer_mlqa_zh
dataset_kwargs: {language: zh, name: Chinese}
