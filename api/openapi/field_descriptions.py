"""What /docs says of each request field whose declaration has no description of its own.

A key is a field's name, or `Type.name` where the name means something else in that type.
"""

_FROM_MODEL = "Default: the model's generation_config.json, or else"

_SAMPLING = {
    "n": "How many choices to generate. They share one prefill. Default: 1.",
    "ResponseRequest.n": "Only 1 on this route.",
    "seed": "The same seed and request give the same answer. Default: a random one.",
    "temperature": f"0 takes the likeliest token; more is more random. {_FROM_MODEL} 1.",
    "top_p": f"Sample from the likeliest tokens that add up to this probability. {_FROM_MODEL} 1.",
    "top_k": f"Sample from this many of the likeliest tokens; 0 or -1 is all. {_FROM_MODEL} all.",
    "min_p": "Leave out tokens whose probability is under this share of the likeliest one's. "
    f"{_FROM_MODEL} 0.",
    "presence_penalty": "Taken off the logit of each token that the answer has used. Default: 0.",
    "frequency_penalty": "Taken off a token's logit for each use in the answer. Default: 0.",
    "repetition_penalty": "Above 1, tokens that the prompt or the answer has used get less likely. "
    f"{_FROM_MODEL} 1.",
    "logit_bias": "Token ids, each with a number that is added to its logit.",
    "allowed_token_ids": "The only tokens that the answer may have.",
    "bad_words": "Texts whose tokens, with or without a space before them, the answer never has.",
}

_LENGTH = {
    "max_tokens": "The most tokens of each choice, reasoning included. It is cut down to what the "
    "context leaves. Default: the model's max_new_tokens, or else the rest of the context.",
    "CompletionRequest.max_tokens": "The most tokens of each choice. It is cut down to what the "
    "context leaves. 0 with echo only scores the prompt.",
    "max_completion_tokens": "OpenAI's newer name for max_tokens. Of the two, the smaller holds.",
    "max_output_tokens": "The most tokens of the response, reasoning included. It is cut down to "
    "what the context leaves. Default: the model's max_new_tokens, or else the rest of it.",
    "min_tokens": "No stop string or stop token ends a choice within this many tokens.",
    "ignore_eos": "Go on past the model's own end tokens.",
    "stop": "A text, or a list of texts, at which the answer ends. Reasoning is not searched.",
    "stop_token_ids": "Token ids that end a choice, besides the model's own.",
    "include_stop_str_in_output": "Keep the stop string at the end of the answer.",
}

_PROMPT = {
    "model": "One of the names that /v1/models lists. It may be left out.",
    "CompletionRequest.prompt": "A text, a list of token ids, or a list of either. Each prompt "
    "gets n choices. A control token's name in the text is that token.",
    "TokenizeRequest.prompt": "The text to tokenize. Give this or messages.",
    "messages": "The conversation, which the chat template turns into the prompt.",
    "input": "A user's message as a text, or the whole conversation as a list of items.",
    "instructions": "A system message, which is put before the input.",
    "add_special_tokens": "Let the tokenizer add its tokens, such as BOS. Default: true for a "
    "plain prompt; false for a conversation, whose template writes them.",
    "truncate_prompt_tokens": "Keep at most this many tokens of the prompt. -1 keeps as many as "
    "leave room for the answer.",
    "cache_salt": "Requests share cached KV only if they have the same tenant and salt.",
    "priority": "Of a tenant's requests that wait, the lowest goes first. Default: 0.",
    "chat_template_kwargs": "Variables for the chat template, such as enable_thinking.",
    "documents": "Sources for the model to draw on, each usually with a title and a text.",
    "add_generation_prompt": "End the prompt by opening the assistant's turn. Default: true.",
    "continue_final_message": "Leave the last message open, so that the model continues it.",
    "tokens": "The token ids to turn into text.",
}

_MESSAGES = {
    "role": "Who speaks. developer is another name for system.",
    "content": "A text, or a list of text parts. A control token's name in it stays plain text.",
    "Message.name": "The speaker's name, or that of the function whose result this is. The chat "
    "template may not show it.",
    "refusal": "The text with which the assistant declined to answer.",
    "Message.reasoning": "The reasoning of an earlier answer. The chat template may not show it.",
    "reasoning_content": "Another name for reasoning.",
    "tool_calls": "The calls that the assistant made in this turn.",
    "Message.function_call": "The older form of tool_calls, with one call.",
    "tool_call_id": "The id of the call that this message gives the result of.",
    "Part.type": "text, input_text, output_text, reasoning_text, summary_text or refusal.",
    "Part.text": "The part's text. The parts of a message are joined by line breaks.",
    "InputItem.type": "message, function_call, function_call_output, custom_tool_call, "
    "custom_tool_call_output, reasoning, additional_tools or item_reference. The calls and "
    "outputs of built-in tools are left out.",
    "InputItem.id": "For an item_reference, the id of an item of a stored response.",
    "InputItem.name": "The tool that was called.",
    "InputItem.input": "The text that a custom tool was called with.",
    "InputItem.tools": "The tools that an additional_tools item adds to the request's.",
    "call_id": "Ties a function_call to its function_call_output.",
    "output": "The result that a function_call_output carries.",
    "summary": "A reasoning item's summary, which is used if the item has no content.",
    "encrypted_content": "It cannot be read, so an item with no content or summary is left out.",
}

_TOOLS = {
    "tools": "The tools that the model may call. Built-in ones, such as web_search, are left out.",
    "tool_choice": "none hides the tools, auto lets the model decide, and required forces a call. "
    "An object names one function, or the tools that are allowed. Default: auto.",
    "parallel_tool_calls": "If false, a choice ends after its first call.",
    "functions": "The older form of tools. Give only one of the two.",
    "ChatRequest.function_call": "The older form of tool_choice, for functions.",
    "Tool.type": "function or custom. Any other is left out.",
    "FlatTool.type": "function, custom or namespace. Any other is left out.",
    "FlatTool.tools": "A namespace's tools. The model knows each as namespace__name.",
    "namespace": "The namespace that the tool is in.",
    "ToolCall.type": "function or custom.",
    "Tool.custom": "A tool whose input is one text.",
    "ToolCall.custom": "The custom tool that was called, and its input.",
    "ToolChoice.custom": "The custom tool that must be called. Only its name is read.",
    "CustomCall.name": "The custom tool that was called.",
    "CustomCall.input": "The text that it was called with.",
    "CustomTool.name": "The name that the model calls it by.",
    "CustomTool.description": "Tells the model what the tool does.",
    "CustomTool.format": "The form of the tool's input. Default: any text.",
    "FlatTool.format": "The form of a custom tool's input. Default: any text.",
    "CustomFormat.type": "text is free, and grammar is shown to the model and enforced.",
    "FlatFormat.type": "text is free, and grammar is shown to the model and enforced.",
    "CustomFormat.grammar": "For the type grammar: its syntax and definition.",
    "syntax": "The language that the definition is in.",
    "definition": "A Lark grammar or a regular expression, which the whole input matches.",
    "FlatTool.defer_loading": "Ignored: the model always sees the tool.",
    "async": "Ignored: the model waits for the call's result.",
    "output_schema": "Ignored: the model does not see it.",
    "web_search_options": "Ignored: this server does not search.",
    "Tool.function": "The function's definition.",
    "ToolCall.function": "The function that was called, and its arguments.",
    "ToolCall.id": "The call's id, which its result gives as tool_call_id.",
    "arguments": "The call's arguments, as JSON.",
    "Function.name": "The name that the model calls it by.",
    "FlatTool.name": "The name that the model calls it by.",
    "FunctionCall.name": "The function that was called.",
    "Function.description": "Tells the model what the function does.",
    "FlatTool.description": "Tells the model what the function does.",
    "parameters": "The JSON Schema of the function's arguments.",
    "Function.strict": "Have a grammar hold the arguments to the schema, also under auto.",
    "FlatTool.strict": "Have a grammar hold the arguments to the schema, also under auto.",
    "allowed_callers": "If it lacks direct, the tool is left out.",
    "ToolChoice.type": "Which of the other fields is given.",
    "ToolChoice.function": "The function that must be called. Only its name is read.",
    "allowed_tools": "The tools that the model may call in this turn.",
    "AllowedTools.mode": "Whether the model may call one of these tools, or must.",
    "AllowedTools.tools": "Some of the request's tools. Only their names are read.",
    "FlatToolChoice.type": "function or custom, with name; or allowed_tools, with mode and tools.",
    "FlatToolChoice.name": "The tool that must be called.",
    "FlatToolChoice.mode": "Whether the model may call one of these tools, or must.",
    "FlatToolChoice.tools": "Some of the request's tools. Only their names are read.",
}

_FORMAT_TYPES = "text is free, json_object is any JSON object, and json_schema follows a schema."
_STRUCTURE = {
    "response_format": "Holds the answer to JSON, or to a JSON Schema.",
    "ResponseFormat.type": _FORMAT_TYPES,
    "json_schema": "For the type json_schema: an object that holds the schema.",
    "schema": "The answer's JSON Schema. It is enforced, but not shown to the model.",
    "ResponseRequest.text": "The form of the answer's text.",
    "format": "Holds the answer to JSON, or to a JSON Schema.",
    "TextFormat.type": _FORMAT_TYPES,
    "TextFormat.name": "Only repeated in the response.",
    "TextFormat.description": "Only repeated in the response. The model does not see it.",
    "strict": "Refuse a schema that cannot be enforced in full. Otherwise it is enforced as far "
    "as it can be, and the account's ignored names the rest.",
    "structured_outputs": "One constraint on the answer, as vLLM takes it.",
    "json": "A JSON Schema that the answer follows, as an object or as text.",
    "json_object": "The answer is a JSON object.",
    "regex": "A regular expression that the whole answer matches.",
    "choice": "The answer is one of these texts.",
    "grammar": "A grammar that the answer follows, in Lark or GBNF.",
    "guided_json": "vLLM's older name for structured_outputs.json.",
    "guided_regex": "vLLM's older name for structured_outputs.regex.",
    "guided_choice": "vLLM's older name for structured_outputs.choice.",
    "guided_grammar": "vLLM's older name for structured_outputs.grammar.",
}

_EFFORT = (
    "Goes to the chat template as reasoning_effort, and as enable_thinking, which is false for "
    "none. It is ignored if the template reads neither."
)
_REASONING = {
    "reasoning_effort": _EFFORT,
    "ResponseRequest.reasoning": "Options for a model that reasons.",
    "effort": _EFFORT,
    "Reasoning.mode": "Only standard.",
    "context": "current_turn drops the reasoning from before the last user message. auto leaves "
    "that to the chat template. So does all_turns.",
}

_RESPONSE = {
    "stream": "Send the answer as server-sent events, while it is written.",
    "stream_options": "What a stream carries besides the answer.",
    "include_usage": "End the stream with a chunk that has the token counts.",
    "continuous_usage_stats": "With include_usage, put the counts so far in every chunk.",
    "skip_special_tokens": "Leave control tokens out of the answer's text. Default: true.",
    "return_token_ids": "Add token_ids to each choice, and prompt_token_ids.",
    "logprob_token_ids": "With logprobs, list these tokens in each output token's place, and not "
    "the likeliest.",
    "ChatRequest.echo": "If the answer goes on from the last message, put that message before it.",
    "return_tokens_as_token_ids": "In logprobs, name each token as token_id:N.",
    "return_token_strs": "Also give each token's name in the vocabulary.",
    "ChatRequest.logprobs": "Give the log probability of each output token.",
    "CompletionRequest.logprobs": "Give the log probability of each output token, and of this "
    "many of the likeliest tokens in its place.",
    "top_logprobs": "How many of the likeliest tokens to list in each output token's place. In a "
    "chat request it needs logprobs.",
    "prompt_logprobs": "Give the log probability of each prompt token, and of this many of the "
    "likeliest tokens in its place.",
    "CompletionRequest.echo": "Put the prompt before the answer, and score it if logprobs is set.",
    "include": "message.output_text.logprobs adds log probabilities. Other entries add nothing.",
    "metadata": "Only repeated in the response.",
    "modalities": "Only text.",
    "verbosity": "Goes to the chat template, and is ignored if that does not read it.",
    "store": "Keep the response, so that it can be fetched and continued. Default: true.",
    "previous_response_id": "A stored response whose conversation this one continues. Its "
    "instructions and tools are not carried over.",
    "background": "Answer at once, and generate whether or not a client is connected.",
    "truncation": "Only disabled: an input that is too long is an error.",
}

_NOT_DONE = "Not done. The account's ignored says so."
_ANTHROPIC = {
    "MessagesRequest.n": "Only 1 on this route.",
    "MessagesRequest.messages": "The conversation. If the assistant speaks last, the model "
    "continues that message.",
    "MessagesRequest.max_tokens": "The most tokens of the answer, thinking included. It is cut "
    "down to what the context leaves. 0 only fills the cache.",
    "MessagesRequest.tool_choice": "Whether the model may or must call a tool. Default: auto.",
    "MessagesRequest.thinking": "Whether a model that can reason does so. Default: disabled.",
    "system": "Instructions that are put before the messages, as a text or as text blocks.",
    "stop_sequences": "Texts at which the answer ends. Thinking and calls are not searched.",
    "output_config": "The form of the answer, and the effort to spend on it.",
    "output_format": "The older name of output_config.format.",
    "OutputConfig.effort": "Goes to the chat template as reasoning_effort.",
    "OutputFormat.type": "Only json_schema. The schema is strict.",
    "MessagesRequest.context_management": f"Edits of the history. {_NOT_DONE}",
    "MessagesRequest.container": f"A place to run code in. {_NOT_DONE}",
    "mcp_servers": f"Servers whose tools are to be called. {_NOT_DONE}",
    "task_budget": f"A limit on the tokens of a whole task. {_NOT_DONE}",
    "ThinkingOptions.type": "enabled and adaptive both let the model reason.",
    "budget_tokens": "Not enforced: only max_tokens limits the thinking.",
    "display": "With omitted, a thinking block has no text, and its signature holds that.",
    "InputMessage.role": "Who speaks. A system message stays where it is.",
    "InputMessage.content": "A text, or a list of blocks.",
    "Block.type": "text, thinking, tool_use, tool_result, search_result, or a document of text. "
    "Images and PDFs are refused. The blocks of server tools are left out.",
    "Block.text": "A text block's text. A message's texts are joined by line breaks.",
    "Block.thinking": "The reasoning of an earlier answer. The chat template may not show it.",
    "Block.signature": "A thinking block's signature, as it came. It is not verified.",
    "Block.id": "A tool_use block's id, which its result gives as tool_use_id.",
    "Block.name": "The tool that was called.",
    "Block.input": "The call's arguments.",
    "tool_use_id": "The id of the call that this block gives the result of.",
    "Block.content": "What a tool_result or a search_result holds: a text, or a list of blocks.",
    "is_error": "The call failed. The model sees 'Error:' before the result.",
    "tool_name": "The tool that a tool_reference names.",
    "Block.tool": "The tool that a tool_addition loads, as an object with its name.",
    "Block.source": "A document's text or blocks, or where a search_result was found.",
    "Block.title": "The title of a document or a search_result.",
    "Block.context": "What else the model should know about a document.",
    "citations": f"Asks for citations of a document. {_NOT_DONE}",
    "MessagesTool.type": "custom, or nothing. A tool that Anthropic defines or runs is left out.",
    "MessagesTool.name": "The name that the model calls it by.",
    "MessagesTool.description": "Tells the model what the tool does.",
    "input_schema": "The JSON Schema of the tool's input.",
    "input_examples": "Inputs that are shown to the model after the description.",
    "MessagesTool.strict": "Have a grammar hold the input to the schema, also under auto.",
    "MessagesTool.allowed_callers": "Unless it includes direct, the tool is left out.",
    "MessagesTool.defer_loading": "Hide the tool until a tool_reference or tool_addition names it.",
    "eager_input_streaming": "Stream the input as it is written, even if it may not be JSON.",
    "MessagesToolChoice.type": "auto lets the model decide, any forces a call, tool forces a call "
    "of the named one, and none hides the tools.",
    "MessagesToolChoice.name": "The tool that must be called.",
    "disable_parallel_tool_use": "End the answer after its first call.",
}

DESCRIPTIONS = (
    _SAMPLING | _LENGTH | _PROMPT | _MESSAGES | _TOOLS | _STRUCTURE | _REASONING | _RESPONSE
) | _ANTHROPIC
