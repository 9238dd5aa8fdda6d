// Keeps the stream of the server's replies open while any event of this page still awaits its reply.
//
// Gradio's server answers an event with a receipt at once, and sends the reply on a stream that it closes when no event
// is left. On an uneven connection, the next event's receipt can overtake that closing message. Gradio's browser code
// would then take the stream for open, close it, and never fetch the reply: Send would seem to do nothing.
// This depends on Gradio's protocol, so check it whenever Gradio's version is raised.
(() => {
  const MESSAGE_END = "\n\n";
  const CLOSING_MESSAGE = /^data: \{"msg":"close_stream"/;
  const LAST_MESSAGE_OF_EVENT = /^data: \{"msg":"process_completed","event_id":"(\w+)"/;
  const plainFetch = window.fetch.bind(window);
  const answeredEvents = new Set();
  const eventsSinceConnecting = new Set(); // The server does not close a stream before it has answered earlier ones.

  async function sendEvent(...request) {
    const receipt = await plainFetch(...request);
    if (receipt.ok) eventsSinceConnecting.add((await receipt.clone().json()).event_id);
    return receipt;
  }

  function connect(request) {
    eventsSinceConnecting.clear();
    return plainFetch(...request);
  }

  async function* readMessages(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const messages = (unfinished + chunk.value).split(MESSAGE_END);
      unfinished = messages.pop();
      yield* messages;
    }
  }

  function isReplyAwaited() {
    return [...eventsSinceConnecting].some((id) => !answeredEvents.has(id));
  }

  // Yield the messages of a stream. If it closes too early, go on with those of a new one.
  async function* readUntilAnswered(response, request) {
    if (!response.ok) throw new Error(`The server's replies could not be fetched: status ${response.status}.`);
    for await (const message of readMessages(response)) {
      if (CLOSING_MESSAGE.test(message)) {
        if (isReplyAwaited()) yield* readUntilAnswered(await connect(request), request);
        else yield message;
        return;
      }
      const answeredId = message.match(LAST_MESSAGE_OF_EVENT)?.[1];
      if (answeredId) answeredEvents.add(answeredId);
      yield message;
    }
  }

  async function openStream(...request) {
    const response = await connect(request);
    if (!response.ok) return response;
    const messages = readUntilAnswered(response, request);
    const encoder = new TextEncoder();
    const body = new ReadableStream({
      async pull(stream) {
        const message = await messages.next();
        if (message.done) stream.close();
        else stream.enqueue(encoder.encode(message.value + MESSAGE_END));
      },
    });
    return new Response(body, { headers: response.headers });
  }

  window.fetch = (resource, options) => {
    const { pathname } = new URL(resource.url ?? resource, location);
    if (pathname.endsWith("/queue/join")) return sendEvent(resource, options);
    if (pathname.endsWith("/queue/data")) return openStream(resource, options);
    return plainFetch(resource, options);
  };
})();
