from ikun.runtime.worker.server import serve

serve()
