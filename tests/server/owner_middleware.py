"""What an owner might give to --middleware."""


async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["x-stamp"] = "function"
    return response


class Teapot:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if not scope["path"].endswith("/tea"):
            return await self.app(scope, receive, send)
        await send({"type": "http.response.start", "status": 418, "headers": []})
        return await send({"type": "http.response.body"})
