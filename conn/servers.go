package conn

import (
	"sync"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
)

const maxKnownServers = 4096

// knownServers is what dials have learned about the addresses that they were given.
type knownServers struct {
	plain handshake.Recent[string]

	mu       sync.Mutex
	verbline map[string]answer // An entry stays until the server behaves otherwise.
}

// An answer is a server's latest offer.
type answer struct {
	terms wire.Terms
	at    time.Time

	lasting bool // The offer was a lasting refusal.
}

// whyPlain returns why the server is taken for one without verbline, or nil.
func (k *knownServers) whyPlain(address string) *handshake.Refusal { return k.plain.Get(address) }

// lastAnswer reports false unless the server is known to have verbline.
func (k *knownServers) lastAnswer(address string) (answer, bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	last, known := k.verbline[address]
	return last, known
}

func (k *knownServers) answered(address string, offer *wire.Offer) {
	k.plain.Put(address, nil)
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.verbline == nil || len(k.verbline) > maxKnownServers {
		k.verbline = map[string]answer{}
	}
	k.verbline[address] = answer{offer.Terms, time.Now(), offer.Refusal != nil && !offer.Refusal.Passing}
}

func (k *knownServers) markPlain(address string, why *handshake.Refusal) {
	k.plain.Put(address, why)
	k.forget(address)
}

// forget makes the server an unknown one.
func (k *knownServers) forget(address string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.verbline, address)
}
