package buffer

import (
	"errors"
	"slices"
)

// ErrRevoked is why a key that has died gets no alias.
var ErrRevoked = errors.New("the key has been revoked")

// InUse returns the key that the peer knows by the given number, if that is in use, or nil.
func (k *Keys) InUse(number uint32) *Key {
	keysMu.Lock()
	defer keysMu.Unlock()
	for n := k.busy.Front(); n != nil; n = n.Next() {
		if key := n.Value; key.revoked == nil && key.Target.Key() == number {
			return key
		}
	}
	return nil
}

// Alias returns a key that opens what of does, which is in use on another link to the same
// peer. It outlasts its uses, and dies with of. A fresh one is in use, as it may need a bind,
// and until that use ends it keeps of in use too.
func (k *Keys) Alias(of *Key) (alias *Key, fresh bool, err error) {
	keysMu.Lock()
	part, g := of.part, of.grant
	of.aliases = slices.DeleteFunc(of.aliases, func(a *Key) bool { return a.revoked != nil })
	if i := slices.IndexFunc(of.aliases, func(a *Key) bool { return a.holder == k }); i >= 0 {
		alias = of.aliases[i]
	}
	keysMu.Unlock()
	if alias != nil {
		return alias, false, nil
	}

	g.Again, g.Further = true, true // The bytes have a way already, so nobody need give memory back for this.
	target, err := k.Open(part, g)
	if err != nil {
		return nil, false, err
	}
	alias = &Key{Target: target, holder: k, block: of.block, from: of.from, to: of.to, kept: true}
	alias.node.Value = alias
	keysMu.Lock()
	defer keysMu.Unlock()
	if of.revoked != nil {
		alias.revoke()
		return nil, false, ErrRevoked
	}
	alias.use(part)
	of.use(part)
	alias.original, of.aliases = of, append(of.aliases, alias)
	return alias, true, nil
}

// Binding reports whether the key, or an alias of it, is an alias that is still being bound.
func (key *Key) Binding() bool {
	keysMu.Lock()
	defer keysMu.Unlock()
	return key.original != nil || slices.ContainsFunc(key.aliases, func(a *Key) bool { return a.original != nil })
}

// Dead reports whether the key has been revoked.
func (key *Key) Dead() bool {
	keysMu.Lock()
	defer keysMu.Unlock()
	return key.revoked != nil
}
