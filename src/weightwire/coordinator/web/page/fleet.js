// The coordinator's document, linked up, and narrowed to what the viewer has chosen.

import { groupBy } from "./parts.js";

export function link(state) {
  for (const model of state.models) {
    for (const version of model.versions) {
      const members = [...version.holders, ...version.readers];
      version.model = model;
      version.title = version.variant ? `${version.name} (${version.variant})` : version.name;
      for (const member of members) {
        member.version = version;
        member.who = `${member.name} ${member.address}`;
      }
      for (const reader of version.readers) {
        reader.nbytes ||= version.nbytes;
        const feeds = reader.sources.reduce((total, [, some]) => total + some, 0);
        reader.sources = reader.sources.length
          ? reader.sources.map(([at, some]) => ({
              member: members[at] ?? standIn(version, "unlisted"),
              share: some / feeds || 0,
            }))
          : [{ member: standIn(version, originOf(version)), share: 1 }];
      }
    }
    model.versions = newestFirst(model.versions);
  }
  return { ...state, versions: state.models.flatMap((model) => model.versions) };
}

// A reader that follows nobody does not tell the coordinator what it reads.
function originOf(version) {
  if (version.stored) return "storage";
  return version.holders.some((holder) => holder.rank !== null) ? "ranks" : "other";
}

function standIn(version, kind) {
  const [name, note] = {
    storage: ["Storage", version.model.name],
    ranks: [`${version.ranks} ranks`, `of run ${version.run}`],
    other: ["Other sources", "partial holders or the archive"],
    unlisted: ["Unlisted holder", "draining, or gone"],
  }[kind];
  version.standIns ??= {};
  return (version.standIns[kind] ??= { kind, name, note });
}

// Each version's variants follow it.
function newestFirst(versions) {
  const families = [...groupBy(versions, (version) => version.name).values()];
  families.forEach((family) => family.sort((a, b) => !!a.variant - !!b.variant));
  return families.reverse().sort((a, b) => b[0].since - a[0].since).flat();
}

// A filter keeps all of a version whose name it matches, and of others the members that it matches.
export function narrow(versions, filter) {
  const text = filter.trim().toLowerCase();
  const has = (...fields) => fields.some((field) => field.toLowerCase().includes(text));
  const matches = (member) => has(member.name, member.address, member.rack, member.place);
  return versions.flatMap((version) => {
    if (!text || has(version.model.name, version.title)) {
      return { version, holders: version.holders, readers: version.readers };
    }
    const [holders, readers] = [version.holders.filter(matches), version.readers.filter(matches)];
    return holders.length || readers.length ? { version, holders, readers } : [];
  });
}

// One for each process, however many versions it holds.
export const processesOf = (holders) => [...new Map(holders.map((h) => [h.who, h])).values()];
