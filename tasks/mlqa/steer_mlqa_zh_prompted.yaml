include: _mlqa_yaml
task: steer_mlqa_zh_prompted
dataset_kwargs: {language: zh, name: Chinese, prompted: true}
