// Reading a stream of events. `EventSource` can neither POST nor send a key.

/** Each event as `{name, data}`. Text has the name "". */
export async function* readEvents(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let [unfinished, name, data] = ["", "", []];
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = piece.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event: ")) name = line.slice("event: ".length);
      else if (line.startsWith("data: ")) data.push(line.slice("data: ".length));
      else if (line === "") {
        if (data.length) yield { name, data: data.join("\n") };
        [name, data] = ["", []];
      }
    }
  }
}
