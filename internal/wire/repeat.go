package wire

import (
	"bytes"
	"encoding/json"
	"sync/atomic"
)

// A repeatedOffer is an offer that is only a refusal, with its JSON. A server gives all
// its lazy connections the same one, and JSON is the largest part of what they cost.
type repeatedOffer struct {
	offer *Offer
	body  []byte
}

// These hold the latest such offer in each direction. Nothing changes what they point to.
var lastEncoded, lastDecoded atomic.Pointer[repeatedOffer]

// onlyRefuses reports whether l is an offer with a refusal, and with no way to connect.
func (l *Line) onlyRefuses() bool {
	o := l.Offer
	return o != nil && *l == Line{Offer: o} && o.Refusal != nil && len(o.Token)+len(o.Endpoints)+len(o.Sites) == 0
}

func (o *Offer) refusesLike(other *Offer) bool {
	return o.Terms == other.Terms && o.Kind == other.Kind && *o.Refusal == *other.Refusal && o.TrafficClass == other.TrafficClass
}

func (o *Offer) clone() *Offer {
	offer, refusal := *o, *o.Refusal
	offer.Refusal = &refusal
	return &offer
}

// marshal returns l's JSON, which the caller must not change.
func (l *Line) marshal() ([]byte, error) {
	if !l.onlyRefuses() {
		return json.Marshal(l)
	}
	if last := lastEncoded.Load(); last != nil && last.offer.refusesLike(l.Offer) {
		return last.body, nil
	}
	body, err := json.Marshal(l)
	if err == nil {
		lastEncoded.Store(&repeatedOffer{l.Offer.clone(), body})
	}
	return body, err
}

// unmarshal decodes body, which it takes over.
func unmarshal(body []byte) (*Line, error) {
	if last := lastDecoded.Load(); last != nil && bytes.Equal(last.body, body) {
		return &Line{Offer: last.offer.clone()}, nil
	}
	line := new(Line)
	if err := json.Unmarshal(body, line); err != nil {
		return nil, err
	}
	if line.onlyRefuses() {
		lastDecoded.Store(&repeatedOffer{line.Offer.clone(), body})
	}
	return line, nil
}
