package rma

import (
	"fmt"

	"github.com/verbline/verbline/internal/wire"
)

// A remoteWindow is a window of the peer's.
type remoteWindow struct {
	id, size uint64
	rights   wire.Rights
	keys     windowKeys

	operations int // This many have started on it and not finished.
	revoked    bool
}

// remoteWindows are the peer's windows. Their numbers count up, so one that is
// missing from their range has been revoked.
type remoteWindows struct {
	items          ItemWriter
	byID           map[uint64]*remoteWindow
	oldest, newest uint64
	keyring        keyring
}

func (r *remoteWindows) openArrived(it *wire.Item) error {
	id := it.Args[0]
	if len(r.byID) >= maxWindows || id <= r.newest {
		return fmt.Errorf("window %d, after window %d and with %d open", id, r.newest, len(r.byID))
	}
	if r.byID == nil {
		r.byID, r.oldest = map[uint64]*remoteWindow{}, id
	}
	r.newest = id
	r.byID[id] = &remoteWindow{id: id, size: it.Args[1], rights: wire.Rights(it.Mode)}
	return nil
}

func (r *remoteWindows) keyArrived(it *wire.Item) error {
	return r.keyring.keyArrived(it, r.byID[it.Args[0]])
}

func (r *remoteWindows) find(id uint64) (*remoteWindow, error) {
	switch w := r.byID[id]; {
	case w != nil && !w.revoked:
		return w, nil
	case r.byID != nil && id >= r.oldest && id <= r.newest:
		return nil, ErrRevoked
	}
	return nil, ErrForeignHandle
}

func (r *remoteWindows) revokeArrived(id uint64) {
	if w := r.byID[id]; w != nil && !w.revoked {
		w.revoked = true
		r.returnIfIdle(w)
	}
}

// returnIfIdle answers a revocation, once the operations before it are over.
func (r *remoteWindows) returnIfIdle(w *remoteWindow) {
	if w.revoked && w.operations == 0 {
		r.keyring.drop(&w.keys)
		delete(r.byID, w.id)
		r.items.Send(wire.Item{Tag: wire.Revoked, Args: [wire.MaxArgs]uint64{w.id}}, nil)
	}
}
