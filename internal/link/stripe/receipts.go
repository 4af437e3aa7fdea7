package stripe

import (
	"fmt"

	"github.com/verbline/verbline/internal/wire"
)

// receipts count a further rail's transfers, modulo 2^32, to tell which have landed. On
// iWARP a completion does not show that, so the peer confirms a note that follows them.
type receipts struct {
	needed bool

	started, completed, ended uint32
	asked, confirmed          uint32

	owed uint32 // The peer's latest request has this serial.
	owes bool
}

// takeLanded reports whether the oldest transfer is over, and then counts it as ended.
func (rs *receipts) takeLanded() bool {
	if rs.ended == rs.completed || rs.needed && rs.ended == rs.confirmed {
		return false
	}
	rs.ended++
	return true
}

// takeNote returns a note that is due.
func (rs *receipts) takeNote() (_ wire.Note, ok bool) {
	switch {
	case rs.owes:
		rs.owes = false
		return wire.Note{Kind: wire.NoteConfirmed, Serial: rs.owed}, true
	case rs.needed && rs.asked != rs.started:
		rs.asked = rs.started
		return wire.Note{Kind: wire.NoteConfirm, Serial: rs.asked}, true
	}
	return wire.Note{}, false
}

func (rs *receipts) confirmedArrived(serial uint32) error {
	if serial-rs.confirmed > rs.asked-rs.confirmed {
		return fmt.Errorf("word that %d transfers have landed, when it was asked about %d", serial, rs.asked)
	}
	rs.confirmed = serial
	return nil
}
