package conn

import (
	"context"
	"log/slog"
	"net"
	"time"
)

// An event is something that happens to a connection for a [Reason].
type event uint8

const (
	fellBack event = iota
	failedOver
	refused
	leftRail // It is counted as failedOver.
	lostStripe
	eventCount
)

var eventTexts = [eventCount]string{
	fellBack:   "verbline: using TCP instead of RDMA",
	failedOver: "verbline: a connection has moved from RDMA to TCP",
	leftRail:   "verbline: a connection has left a rail that failed, and is looking for another",
	lostStripe: "verbline: a connection has stopped striping over a rail that failed",
	refused:    "verbline: no connection, since RDMA is required",
}

// logAgainAfter is how long a cause must be absent before it is logged again.
const logAgainAfter = 10 * time.Minute

// A cause is what makes two events the same to a reader of the log.
type cause struct {
	event  event
	reason Reason
	peer   bool
}

// record counts an event, and logs it if its cause is new.
func (t *Transport) record(what event, why *FallbackError, peer net.Addr) {
	isNew := t.count(what, why)
	if isNew {
		t.log(what, why, peer)
	}
}

// count counts an event, and reports whether its cause is new.
func (t *Transport) count(what event, why *FallbackError) bool {
	key, now := cause{what, why.Reason, why.Peer}, time.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.events[what][why.Reason]++
	last, seen := t.lastSeen[key]
	t.lastSeen[key] = now
	return !seen || now.Sub(last) >= logAgainAfter
}

func (t *Transport) log(what event, why *FallbackError, peer net.Addr) {
	if t.cfg.Logger == nil {
		return
	}
	level := slog.LevelWarn
	if what == fellBack && (why.Reason == ReasonDisabled || why.Reason == ReasonPlainPeer || why.Reason == ReasonLazy) {
		level = slog.LevelInfo // One of the two ends chose TCP, so nothing is wrong.
	}
	attrs := []slog.Attr{slog.String("reason", string(why.Reason)), slog.String("error", why.Error())}
	if peer != nil {
		attrs = append(attrs, slog.String("peer", peer.String()))
	}
	t.cfg.Logger.LogAttrs(context.Background(), level, eventTexts[what], attrs...)
}
