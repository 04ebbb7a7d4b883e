CHAT = "/v1/chat/completions"
SHORT = {"messages": [{"role": "user", "content": "Tell me about tides."}], "max_tokens": 8}
WORDY = {"messages": [{"role": "user", "content": "Tell me about tides. " * 20}], "max_tokens": 8}


def text_in(response):
    return response.json()["choices"][0]["message"]["content"]


def cached_in(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
