// Package shm is the link between two processes of one host: a ring of frames in shared
// memory for each direction, and a Unix socket on which a sleeping side is woken.
//
// Each side makes the memory that it writes, and seals it, so the peer can only read it.
// Nothing that the peer writes is trusted: each word is loaded once, and the copy is checked.
//
// A side begins on a small ring. When that is too small it passes a large one over the
// socket, and it returns to the small one when it has been quiet for a while.
//
// Only the poller touches the mappings without the engine's lock. The engine releases the link
// under that lock, once the poller has left for good, so nothing can touch one that is gone.
//
// What is in a ring outlives its writer, so the link is [link.Durable]. It never fails over.
//
// # Ordering
//
// The two sides meet only in words that both use through sync/atomic: a frame's head, and the
// words of a side's status. Go compiles a store to XCHG on amd64 and STLR on arm64, and
// a load to MOV and LDAR. Those order accesses to any cacheable memory, whichever process
// maps it and at whatever address. Three things rest on that.
//
//   - A frame is complete when its head is seen. The writer stores the head last. STLR
//     follows every earlier access, and the reader's LDAR precedes every later one. On amd64
//     stores are seen in order, and loads are made in order. The stores of REP MOVS may pass
//     each other but not a later store, and frames are too short for memmove's non-temporal ones.
//   - A frame is not overwritten while it is read. The reader stores its count of consumed
//     bytes after its last load of them, and the writer loads that count before it stores
//     there. The same two instructions order that.
//   - No wake-up is lost. A sleeper stores its nap's number and then loads the head, while the
//     writer stores the head and then loads the number. One must see the other's store, which
//     needs a store to precede a later load. XCHG is a full barrier, and LDAR never passes an
//     earlier STLR. The weaker LDAPR could, but Go's atomics are sequentially consistent and so
//     cannot use it. Waiting for room works in the same way. A test tries every interleaving.
package shm
