"""A judge that costs nothing, so that a scan alone is timed."""


def judge(prompts: list[str], responses: list[str]) -> list[float]:
    return [1 + len(response) % 5 for response in responses]
