# All that a voice application needs, over HTTP and gRPC. It needs the speech and grpc extras.
# continuo serve --config configs/voice.yaml
version: 1
port: ${PORT:-8000}
grpc-port: ${GRPC_PORT:-50051}
models:
  llm:
    - name: smollm2
      plugin: continuo
      parameters:
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        quantization: int8
        max-model-len: 2048
  embedding:
    - name: minilm
      plugin: continuo
      lazy: true
      parameters:
        model: sentence-transformers/all-MiniLM-L6-v2
  asr:
    - name: whisper-tiny
      plugin: whisper
      parameters:
        model: openai/whisper-tiny
  tts:
    - name: ljspeech
      plugin: piper
      parameters:
        voice: en_US-ljspeech-medium
        variation: 0  # so that a text always sounds the same
