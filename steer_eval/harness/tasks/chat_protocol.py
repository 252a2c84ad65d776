"""Zero-shot tasks whose protocol is a chat. Their YAML sets `chat_protocol: true` in its metadata."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from steer_eval.errors import SteerEvalError
from steer_eval.harness.tasks.base import SteerTask


class ChatProtocolTask(SteerTask):
    def build_all_requests(self, **options: Any) -> None:
        settings = self.config.metadata
        if not isinstance(settings.get("chat_protocol"), bool):
            raise SteerEvalError(
                f"chat_protocol must be true or false, not {settings.get('chat_protocol')!r}"
            )
        template = options.get("chat_template") if options.get("apply_chat_template") else None
        if template and not _has_system_role(template):
            options["chat_template"] = functools.partial(_instructing_as_user, template)
        if not template and settings["chat_protocol"] and not _is_base_model(settings):
            raise SteerEvalError(
                f"{self.config.task} is a chat task, and a task cannot turn the chat template on. Add "
                "--apply_chat_template (in Python, apply_chat_template=True). For plain prompts instead, "
                """give --metadata '{"chat_protocol": false}'"""
            )
        self.config.metadata = {**settings, "prompt_format": "chat template" if template else "plain text"}
        super().build_all_requests(**options)

    def fewshot_context(self, doc: Mapping[str, Any], *args: Any, **options: Any) -> Any:
        if options.get("apply_chat_template"):
            return super().fewshot_context(doc, *args, **options)
        # lm-eval would run the instructions into the question, and end with nothing to continue from.
        parts = (options.get("system_instruction"), self.config.description, self.doc_to_text(doc))
        return "\n\n".join(filter(None, parts)) + "\nAnswer:"


def _has_system_role(template: Callable[..., Any]) -> bool:
    """For a template without one, such as Gemma 2's, lm-eval drops the instructions."""
    probe = [{"role": "system", "content": "The probe."}, {"role": "user", "content": "?"}]
    return "The probe." in str(template(probe))


def _instructing_as_user(template: Callable[..., Any], messages: list[dict[str, str]], **options: Any) -> Any:
    merged = "\n\n".join(message["content"] for message in messages)
    return template([{"role": "user", "content": merged}], **options)


def _is_base_model(settings: Mapping[str, Any]) -> bool:
    """Whether the model arguments, which lm-eval adds to the metadata, name a tokenizer with no template."""
    name = settings.get("tokenizer") or settings.get("pretrained")
    if not isinstance(name, str):
        return False
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name,
            revision=str(settings.get("revision", "main")),
            subfolder=settings.get("subfolder", ""),
            trust_remote_code=False,
        )
    except (OSError, ValueError):
        return False
    return not tokenizer.chat_template
