// Returns the station's answer, or throws an error whose message a reviewer can act on.
async function request(address, body) {
  let response;
  try {
    response = await fetch(address, { method: body === undefined ? "GET" : "POST", body, signal: AbortSignal.timeout(15000) });
  } catch {
    throw new Error("The station does not answer. Check that `cervscan review` is running, and open its link again.");
  }
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
