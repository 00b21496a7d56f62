def run(request):
    return {}
