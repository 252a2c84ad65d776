"""The reference row of Farhang et al., Table 1: a hosted chat model answers the task."""

from lm_eval.models.utils import postprocess_generated_text

from steer_eval.engine.requests import Generation
from steer_eval.errors import SteerEvalError
from steer_eval.harness.prepared import Prepared
from steer_eval.llm.client import ChatClient, connect
from steer_eval.progress import OnProgress
from steer_eval.search.objective import only_task
from steer_eval.study.measure import Entry
from steer_eval.study.tuning_options import TuningOptions


def reference_client(options: TuningOptions) -> ChatClient:
    return connect(str(options.reference), options.reference_url, options.reference_key_env)


def check_answerable(prepared: Prepared) -> None:
    name = only_task(prepared)
    task = prepared.tasks[name]
    if task.OUTPUT_TYPE != "generate_until" or task.config.num_fewshot or task.config.repeats > 1:
        raise SteerEvalError(
            "reference: a chat model can answer only a generative task with no few-shot examples or "
            f"repeats, and {name} is not one"
        )


def reference_entry(prepared: Prepared, options: TuningOptions, on_progress: OnProgress) -> Entry:
    """With the task's own messages, sampling settings and scoring."""
    name, client = only_task(prepared), reference_client(options)
    examples = prepared.examples[name]
    conversations = [
        prepared.tasks[name].fewshot_context(
            example.doc,
            0,
            apply_chat_template=True,
            fewshot_as_multiturn=True,
            chat_template=lambda messages, **_: messages,
        )
        for example in examples
    ]
    (decoding,) = {r.decoding for e in examples for r in e.calls[0][0].requests if isinstance(r, Generation)}
    replies = client.ask_all(
        conversations,
        str,
        max_tokens=decoding.max_new_tokens,
        temperature=decoding.temperature,
        top_p=decoding.top_p if decoding.top_p < 1 else None,
        on_progress=on_progress,
    )
    fields = {"name": client.description, "control": True}
    if errors := [reply.error for reply in replies if reply.value is None]:
        cause = (
            f"{len(errors)} of {len(replies)} replies are missing; a rerun asks only for them. {errors[0]}"
        )
        return Entry("reference", fields=fields, failure=cause)
    texts = [postprocess_generated_text(reply.value, list(decoding.stop), None) for reply in replies]
    record = {"config": {"model": client.description}, "model_name": options.reference}
    return Entry("reference", fields=fields, result=prepared.replay(texts) | record)
