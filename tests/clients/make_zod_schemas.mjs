// Prints zod_schemas.json: what zod writes for its own types, in version 4 and through zod-to-json-schema in version 3.
//
//     npm install zod@4.6.7 zod-to-json-schema && node make_zod_schemas.mjs > zod_schemas.json

import * as z from "zod";
import * as z3 from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const plain = `email url uuid uuidv4 guid emoji nanoid cuid cuid2 ulid xid ksuid ipv4 ipv6 mac cidrv4 cidrv6 base64 base64url e164 jwt
  hex hostname creditCard iban int int32 uint32 float32 float64 file json any`.split(/\s+/);
const text = z.string();
const tree = z.object({ name: text, get children() { return z.array(tree).max(1).describe("below"); } });
const tagged = (kind) => z.object({ kind: z.literal(kind), size: z.int() });

const four = {
  ...Object.fromEntries(plain.map((name) => [name, z[name]()])),
  date: z.iso.date(),
  time: z.iso.time(),
  datetime: z.iso.datetime({ offset: true }),
  localDatetime: z.iso.datetime({ local: true }),
  duration: z.iso.duration(),
  affixes: text.startsWith("a").endsWith("b").includes("c").lowercase(),
  password: text.regex(/^(?=.*[A-Z])(?=.*\d)(?!.*\s).{8,12}$/),
  template: z.templateLiteral(["a", z.number()]),
  multiple: z.number().positive().multipleOf(0.25).max(100),
  record: z.record(text, z.boolean()),
  enumRecord: z.record(z.enum(["a", "b"]), z.boolean()),
  partialRecord: z.partialRecord(z.enum(["a", "b"]), z.boolean()),
  patternRecord: z.record(text.regex(/^a/).max(5), z.boolean()),
  numberRecord: z.record(z.number(), z.boolean()),
  uuidRecord: z.record(z.uuid(), z.boolean()),
  tuple: z.tuple([text], z.int()),
  intersection: z.intersection(z.object({ a: text }), z.object({ b: text })),
  discriminated: z.discriminatedUnion("kind", [tagged("a"), tagged("b")]),
  xor: z.xor([text, text.min(3)]),
  nullable: z.enum(["a", "b"]).nullable(),
  never: z.object({ a: z.never().optional() }),
  tree,
};

const text3 = z3.string();
const inner = z3.object({ x: text3 });
const three = {
  set: z3.set(text3),
  map: z3.map(text3, z3.boolean()),
  bigint: z3.bigint(),
  optionals: text3.optional().array(),
  shared: z3.object({ a: inner, b: inner }),
  tuple: z3.tuple([text3, text3]),
  emoji: text3.emoji(),
  jwt: text3.jwt(),
  ip: text3.ip(),
  date: z3.date(),
  prefix: text3.startsWith('a-b/é "'),
  enumRecord: z3.record(z3.enum(["a"]), text3),
  intersection: z3.intersection(inner, z3.object({ y: text3 })),
};

const schemas = [
  ...Object.entries(four).map(([name, v]) => [`zod.${name}`, z.toJSONSchema(z.object({ v }))]),
  ...Object.entries(three).map(([name, v]) => [`zod3.${name}`, zodToJsonSchema(z3.object({ v }))]),
];
console.log(`{\n${schemas.map(([name, schema]) => `"${name}": ${JSON.stringify(schema)}`).join(",\n")}\n}`);
