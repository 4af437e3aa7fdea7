package rdma

import "github.com/verbline/verbline/internal/verbs"

// A Target is memory that one queue pair's peer may reach. It is a registration
// of its own, of just those bytes, so its key opens nothing else.
type Target struct {
	region
	mw     verbs.Window
	key    uint32
	rights verbs.Access
}

// Expose lends the peer a target of between least and most bytes, a power of
// two. Beyond least, it takes no more than a third of what is left to lend.
//
// Where the device has memory windows, the key works only through this queue
// pair, once [QueuePair.Bind] has been called. Elsewhere it works for any
// connected peer that guesses it. The target must be closed before q is.
func (q *QueuePair) Expose(least, most int) (*Target, error) {
	if q.isZero() {
		return nil, zeroError(q)
	}
	return q.expose(least, most, 0)
}

func (q *QueuePair) expose(least, most int, ordering verbs.Access) (*Target, error) {
	return q.newTarget(verbs.RemoteWrite|ordering, q.dev.hasWindows(), func(b *budget, access verbs.Access) (region, error) {
		return b.pinShare(q.dev, least, most, access)
	})
}

// Grant gives the peer a key to part, which lies in m, with the given rights. In
// other ways it is like [QueuePair.Expose]. The target must be closed before m is.
func (q *QueuePair) Grant(m *Memory, part []byte, read, write bool) (*Target, error) {
	if q.isZero() {
		return nil, zeroError(q)
	}
	if m.isZero() {
		return nil, zeroError(m)
	}
	var rights verbs.Access
	if read {
		rights |= verbs.RemoteRead
	}
	if write {
		rights |= verbs.RemoteWrite
	}
	return q.grant(m, part, rights)
}

func (q *QueuePair) grant(m *Memory, part []byte, rights verbs.Access) (*Target, error) {
	if !m.pinnableBy(q) {
		return nil, ErrNoLoan
	}
	// The kernel needs write access to any pages that a memory window may be bound over.
	return q.newTarget(rights, q.dev.hasWindows() && !m.readOnly, func(b *budget, access verbs.Access) (region, error) {
		return b.pinInPlace(q.dev, part, access)
	})
}

// Landing returns memory for a bounce ring: the local side of q's own READs and
// WRITEs, when the caller's bytes are not pinned. It is sized as by
// [QueuePair.Expose]. A pool's buffer would not do, because iWARP needs remote-write
// rights on the destination of a READ.
func (q *QueuePair) Landing(least, most int) (*Target, error) {
	if q.isZero() {
		return nil, zeroError(q)
	}
	var rights verbs.Access
	if q.dev.attr.IWARP {
		rights = verbs.RemoteWrite
	}
	return q.newTarget(rights, false, func(b *budget, access verbs.Access) (region, error) {
		return b.pinShare(q.dev, least, most, access|verbs.LocalWrite|relaxed)
	})
}

// pinShare pins a loan that, beyond least, takes at most a third of what is left.
func (b *budget) pinShare(dev *device, least, most int, access verbs.Access) (region, error) {
	share := b.makeRoom(3*int64(most), true) / 3
	return b.pin(dev, least, int(min(int64(most), share)), access, true)
}

// newTarget opens the memory that pin returns. rights may include relaxed.
func (q *QueuePair) newTarget(rights verbs.Access, useMW bool, pin func(*budget, verbs.Access) (region, error)) (*Target, error) {
	t, access := &Target{rights: rights &^ relaxed}, rights
	if useMW {
		access = verbs.WindowBind | rights&relaxed
	}
	if useMW || rights&verbs.RemoteWrite != 0 {
		access |= verbs.LocalWrite
	}

	b := &q.dev.host.budget
	b.mu.Lock()
	var err error
	t.region, err = pin(b, access)
	b.mu.Unlock()
	if err != nil {
		return nil, err
	}

	t.key = t.raw.RKey()
	if !useMW {
		return t, nil
	}
	t.mw, err = q.dev.newWindow()
	if t.mw != nil {
		return t, nil
	}
	t.Close()
	if err != nil {
		return nil, err
	}
	return q.newTarget(rights, false, pin)
}

// NeedsBind reports whether t is reached through a memory window.
func (t *Target) NeedsBind() bool { return notNil(t).mw != nil }

// Bind posts the unsignalled request that binds t's memory window. It takes a place
// in the send queue, and the peer can use the key once a later send has reached it.
func (q *QueuePair) Bind(id uint64, t *Target) (err error) {
	if q.isZero() {
		return zeroError(q)
	}
	if t.isZero() {
		return zeroError(t)
	}
	t.key, err = q.qp.Bind(id, t.mw, t.raw, t.rights)
	return opError("bind a memory window", q.dev.name, err)
}

// Bytes returns the target's memory. The peer may change it at any time.
func (t *Target) Bytes() []byte { return notNil(t).mem }

// Addr returns the address that the peer writes to.
func (t *Target) Addr() uint64 { return addressOf(notNil(t).mem) }

// Key returns the key that the peer writes with.
func (t *Target) Key() uint32 { return notNil(t).key }

// LKey returns the key for this side's own work requests.
func (t *Target) LKey() uint32 { return made(t).raw.LKey() }

// Close revokes the key, and unmaps memory that was mapped for it. Call it once.
func (t *Target) Close() {
	made(t)
	if t.mw != nil {
		_ = t.mw.Close() // It fails only on a removed device.
	}
	b := &t.dev.host.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.unpin(t.region)
}
