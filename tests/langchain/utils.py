import functools
import operator


def sum_chunks(chunks):
    return functools.reduce(operator.add, chunks)


def get_subtask_texts(message):
    return [subtask["text"] for subtask in message.response_metadata["ata"]["subtasks"]]
