"""The gateway's HTTP port: the OpenAI API, REST, and the web page.

Every route calls the same guarded API as gRPC does, so keys, limits and errors are the same. A
request passes `edge`, which admits it, cancels it if its caller leaves and reports its failure,
and reaches `openai` or `rest`. `page/` is served as it is, and uses only `rest`.
"""
