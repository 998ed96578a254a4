// Talking to the server.

const token = new URLSearchParams(location.search).get("token");

export const url = (path, query = {}) => `api/${path}?${new URLSearchParams({ ...query, token })}`;

/** Throws an Error with the server's words. Its `status` is 0 if there was no answer. */
export async function call(path, { query, body, method = body ? "POST" : "GET" } = {}) {
  const options = { method, body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(url(path, query), options).catch(() => null);
  if (response?.ok) return response;
  const message = response
    ? await response.text()
    : "The server does not answer. Is wsseg-label still running?";
  throw Object.assign(new Error(message), { status: response?.status ?? 0 });
}

export const json = async (path, options) => (await call(path, options)).json();

export const project = await json("project");

export const colour = (value) => `rgb(${project.colours[value]})`;
